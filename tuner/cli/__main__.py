from gemmtune.tuner.cli import main

main()
