"""What the three trainers share on a worker. Nothing here imports pyspark or a framework."""
