from stampbus.cli import main

main()
