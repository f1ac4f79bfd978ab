from rollpool.cli.main import main

main()
