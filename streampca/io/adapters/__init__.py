"""An adapter for each library whose objects are inputs. `io.objects` says what one defines."""
