"""The job queue, the jobs' state machine, and the scheduler of periodic tasks."""
