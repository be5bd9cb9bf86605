//! Reads the text that an agent serves to Prometheus.

/// Lists whydns's series in `scrape`. Each item is a series' name with its labels, and its value.
pub fn series(scrape: &str) -> impl Iterator<Item = (&str, f64)> {
    let samples = scrape.lines().filter(|line| line.starts_with("whydns_"));
    let samples = samples.filter_map(|line| line.rsplit_once(' '));
    samples.map(|(name, value)| (name, value.parse().unwrap()))
}

/// Sums the series in `scrape` whose name and labels contain every word of `words`.
pub fn sum(scrape: &str, words: &str) -> u64 {
    let fits = |name: &str| words.split(' ').all(|word| name.contains(word));
    series(scrape).filter(|(name, _)| fits(name)).map(|(_, value)| value as u64).sum()
}
