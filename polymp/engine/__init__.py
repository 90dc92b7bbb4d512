"""What runs a trainer's steps: the job, its batches, and the eager engine with its parts."""
