"""Evidence in, violations out: one file a detector. No I/O, no SGLang."""
