//! Compares whydns's JSON with patterns.

use serde_json::{Value, json};

/// As the last item of a pattern's list, this allows any further items.
pub const OTHERS: &str = "...";

/// As the last item of a pattern's list, this allows further items that fit `pattern`.
pub fn any_number_of(pattern: Value) -> Value {
    json!({OTHERS: pattern})
}

/// Says whether `value` fits `pattern`.
///
/// An object must have the pattern's fields, and may have more. A list must have one item for each of
/// the pattern's, in any order, and no more unless the pattern ends in [`OTHERS`] or
/// [`any_number_of`]. A string that starts with `~` fits any string that contains the rest of it.
pub fn fits(value: &Value, pattern: &Value) -> bool {
    match (value, pattern) {
        (Value::Object(value), Value::Object(pattern)) => pattern
            .iter()
            .all(|(key, pattern)| value.get(key).is_some_and(|value| fits(value, pattern))),
        (Value::Array(values), Value::Array(patterns)) => match &patterns[..] {
            [wanted @ .., last] if last == OTHERS => share_out(values, wanted, &|_| true),
            [wanted @ .., last] if let Some(other) = last.get(OTHERS) => {
                share_out(values, wanted, &|value| fits(value, other))
            }
            wanted => wanted.len() == values.len() && share_out(values, wanted, &|_| false),
        },
        (Value::String(value), Value::String(pattern))
            if let Some(part) = pattern.strip_prefix('~') =>
        {
            value.contains(part)
        }
        _ => value == pattern,
    }
}

/// Says whether each of `patterns` can have one of `values` to itself, such that the rest `may_be_left`.
fn share_out(values: &[Value], patterns: &[Value], may_be_left: &dyn Fn(&Value) -> bool) -> bool {
    let [pattern, rest @ ..] = patterns else { return values.iter().all(may_be_left) };
    (0..values.len()).any(|at| {
        fits(&values[at], pattern)
            && share_out(&[&values[..at], &values[at + 1..]].concat(), rest, may_be_left)
    })
}

#[track_caller]
pub fn assert_fits(value: &Value, pattern: Value) {
    assert!(fits(value, &pattern), "expected {pattern}\n  in {value}");
}
