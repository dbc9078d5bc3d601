from rollmesh_cli.main import main

main()
