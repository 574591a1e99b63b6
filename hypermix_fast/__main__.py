from hypermix_fast.cli import main

main()
