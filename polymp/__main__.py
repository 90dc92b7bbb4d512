from polymp.cli import main

main()
