"""From stored scores to contrasts, audits and the verdict. Needs no torch."""
