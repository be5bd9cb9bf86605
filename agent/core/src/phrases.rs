//! Small pieces of English, and of shell.

use std::fmt::Display;

/// "1 query", "2 queries".
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match (number.try_into().unwrap_or(u64::MAX), noun.strip_suffix('y')) {
        (1, _) => format!("1 {noun}"),
        (number, Some(stem)) => format!("{number} {stem}ies"),
        (number, None) => format!("{number} {noun}s"),
    }
}

/// "a", "a and b", "a, b, c and 4 more".
pub fn listed<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let mut shown: Vec<_> = items.by_ref().take(3).map(|item| item.to_string()).collect();
    if let Some(fourth) = items.next() {
        let more = items.count();
        shown.push(if more == 0 { fourth.to_string() } else { format!("{} more", more + 1) });
    }
    match shown.split_last() {
        Some((last, rest @ [_, ..])) => format!("{} and {last}", rest.join(", ")),
        _ => shown.concat(),
    }
}

/// `word` as one argument of a suggested command, whatever is in it.
pub fn quoted(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=,@".contains(c))
    {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn phrases() {
        assert_eq!(
            [count(1, "query"), count(2, "query"), count(0, "pod")],
            ["1 query", "2 queries", "0 pods"]
        );
        assert_eq!(
            [listed(1..2), listed(1..3), listed(1..7)],
            ["1", "1 and 2", "1, 2, 3 and 3 more"]
        );
        assert_eq!([quoted("eth0.5"), quoted("a;b'$(c)")], ["eth0.5", r"'a;b'\''$(c)'"]);
    }
}
