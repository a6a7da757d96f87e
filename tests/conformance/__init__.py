"""Long checks of the WebSocket protocol that are run by hand: the Autobahn suite and a fuzzer."""
