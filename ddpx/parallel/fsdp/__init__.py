"""Full sharding: each rank holds one shard of every parameter, gradient and tensor of optimizer state."""
