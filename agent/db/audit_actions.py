"""The values of `AuditRecord.action` that code queries.

They are stored in the database, so changing one needs a migration. An action that is only
displayed is free text at its call site.
"""

# The detail of these two holds the instance count.
INSTANCES_RECEIVED = "sent"
INSTANCES_RETRIEVED = "supplied"

STUDY_FETCHED = "fetched"
STUDY_REASSIGNED = "corrected"
STUDY_RETRIED = "retried"
STUDY_REPROCESSED = "reprocessed"

RESULT_DELIVERED = "delivered"
RESULT_RESENT = "resent"
RESULT_REVOKED = "revoked"
RESULT_REDIRECTED = "redirected"
RESULT_DROPPED = "dropped"

BACKUP_VERIFIED = "verified a backup"
BACKUP_RESTORED = "restored a backup"
# The detail lists the names of the expired backups that rotation has not deleted.
BACKUPS_KEPT = "kept backups"

# Each action for a page view or a read through the API starts with this.
VIEW_PREFIX = "viewed"
