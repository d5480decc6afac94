"""Runs maintenance jobs in the caller's thread, for a command or before the node starts."""

from sqlalchemy import select

from agent.context import AppContext
from agent.db.models import Job, MaintenanceJobType
from agent.jobs.runner import JobHandler, lock_job_type, run_job


def run_pending_jobs(
    context: AppContext, job_type: MaintenanceJobType, handler: JobHandler
) -> None:
    """Run each job of `job_type` once, due or not, including those that `handler` enqueues.

    A job that fails does not stop the others, and the first error is raised at the end.
    """
    last_job_id, first_error = 0, None
    with lock_job_type(context, job_type):
        while True:
            query = select(Job).filter_by(kind=job_type).where(Job.id > last_job_id)
            with context.database.read() as session:
                job = session.scalar(query.order_by(Job.id).limit(1))
            if job is None:
                break
            last_job_id = job.id
            try:
                run_job(context, job, handler)
            except Exception as error:
                first_error = first_error or error
    if first_error:
        raise first_error
