"""From MMDetection 2 and 3. In a config, an absent key has MMDetection's default."""
