from placement.policy.jobs.job import Trainer

TRAINER = Trainer("sd-scripts", lambda whole: False, lambda job: None)
