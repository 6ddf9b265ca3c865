from placement.policy.jobs.job import Trainer

TRAINER = Trainer("SimpleTuner", lambda whole: False, lambda job: None)
