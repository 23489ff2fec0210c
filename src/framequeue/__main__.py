from framequeue.cli.main import main

main()
