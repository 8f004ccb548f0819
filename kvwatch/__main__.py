from kvwatch.cli.main import main

main()
