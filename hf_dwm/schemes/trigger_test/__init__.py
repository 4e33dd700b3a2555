"""Additive triggers tested against decoys: what the trigger schemes share."""
