"""Everything behind ``lightning-noisy run``, in folders by job. The library never imports it."""
