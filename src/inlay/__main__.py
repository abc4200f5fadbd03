from inlay.cli import main

main()
