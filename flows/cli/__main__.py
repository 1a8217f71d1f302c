from baguan.flows.cli import main

main()
