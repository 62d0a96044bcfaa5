"""What a run will take, by arithmetic alone: its parameters, its work and each rank's memory."""
