from jaxsaerl.cli.main import run

run()
