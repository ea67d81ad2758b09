from tensorloft._cli.main import main

main()
