"""Real SGLang prefill/decode on a CPU, for the demo, the tests and the benchmarks."""
