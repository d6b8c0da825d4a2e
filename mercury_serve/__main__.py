from mercury_serve.cli.main import main

main()
