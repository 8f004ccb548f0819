"""Each module measures one cost beside its baseline, in one run."""
