from rollpool.agent.command import command

command(prog_name="rollpool agent")
