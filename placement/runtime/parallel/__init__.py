"""Several ranks under `parallel`: their process group, their replicas and their shards."""
