"""Distribution families. Each has a public class, and a `DistributionImpl` with its formulas."""
