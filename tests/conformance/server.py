"""Autobahn's fuzzing server, for its own Python 2.7. Unlike its wstest command, this listens on loopback alone."""

import json
import sys

from autobahntestsuite.fuzzing import FuzzingServerFactory
from twisted.internet import reactor

spec = json.loads(sys.argv[1])
reactor.listenTCP(spec["port"], FuzzingServerFactory(spec), interface="127.0.0.1")
sys.stdout.write("listening\n")
sys.stdout.flush()
reactor.run()
