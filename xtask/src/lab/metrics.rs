//! Reads the text that an agent serves to Prometheus.

/// The name and labels of each of whydns's series in `scrape`, with its value.
pub fn series(scrape: &str) -> impl Iterator<Item = (&str, f64)> {
    let samples = scrape.lines().filter(|line| line.starts_with("whydns_"));
    let samples = samples.filter_map(|line| line.rsplit_once(' '));
    samples.map(|(name, value)| (name, value.parse().unwrap()))
}

/// The sum of the series in `scrape` whose name and labels contain every word of `words`.
pub fn sum(scrape: &str, words: &str) -> u64 {
    let fits = |name: &str| words.split(' ').all(|word| name.contains(word));
    series(scrape).filter(|(name, _)| fits(name)).map(|(_, value)| value as u64).sum()
}
