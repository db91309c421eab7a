"""``run_elastic``: functions under Horovod's ``@hvd.elastic.run``, restarted from their last commit."""
