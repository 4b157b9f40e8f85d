from broker_sched.cli.main import main

main(prog_name="broker-sched")
