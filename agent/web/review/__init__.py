"""The radiologist's pages: reading queue, study page, viewer and review forms."""
