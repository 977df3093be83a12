from runsleuth.cli import main

main()
