from placement.policy.jobs.job import Trainer

TRAINER = Trainer("OneTrainer", lambda whole: False, lambda job: None)
