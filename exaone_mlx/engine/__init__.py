"""Token ids in, token ids out: scheduling, sampling, drafting and prefix reuse."""
