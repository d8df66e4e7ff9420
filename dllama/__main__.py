from dllama.cli.main import main

main()
