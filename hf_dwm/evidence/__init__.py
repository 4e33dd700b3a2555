"""Reports, their evidence and audits."""
