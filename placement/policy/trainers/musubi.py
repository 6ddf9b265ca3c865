from placement.policy.jobs.job import Trainer

TRAINER = Trainer("musubi-tuner", lambda whole: False, lambda job: None)
