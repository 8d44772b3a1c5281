from benchmarks.networks import main

main()
