"""The part of tdebug that lives in the program. `main`, `server` and `script` import no torch."""
