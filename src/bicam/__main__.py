from bicam.cli import main

main()
