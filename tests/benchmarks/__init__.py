"""The benchmarks of `make bench`. Each times complete processes against a peer, and checks that the results agree."""
