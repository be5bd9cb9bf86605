//! The times that people give to `--since` and `--until`.

use std::{str::FromStr, time::Duration};

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp, civil, tz::Offset};
use whydns_core::time::earlier;

const DAY: SignedDuration = SignedDuration::from_hours(24);

#[derive(Clone, Copy, Debug)]
pub enum Moment {
    Ago(Duration),
    At(Timestamp),
    /// The latest time at which a UTC clock showed this.
    OnTheClock(civil::Time),
}

impl FromStr for Moment {
    type Err = String;

    /// A time without a zone is UTC, since that is what whydns prints.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_uppercase();
        let text = text.trim_end_matches("UTC").trim_end();
        // 03:00:00 could also be read as three hours.
        let span =
            if text.contains(':') { None } else { text.to_ascii_lowercase().parse::<Span>().ok() };
        let ago = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
        // A bare number such as 15 lacks its unit, and must not be read as three in the afternoon.
        let has_shape = text.contains([':', '-']);
        if let Some(ago) = ago.filter(|ago| !ago.is_zero()) {
            Ok(Self::Ago(ago.unsigned_abs()))
        } else if let Ok(time) = text.parse() {
            Ok(Self::At(time))
        } else if has_shape
            && let Ok(time) = text.parse().and_then(|it| Offset::UTC.to_timestamp(it))
        {
            Ok(Self::At(time))
        } else if let Some((time, offset)) = text.rsplit_once(['+', '-'])
            && time.contains(':')
            && !time.contains('-')
        {
            Err(format!(
                "a time with the offset {offset} needs its date, as in 2026-03-02T03:00+01:00"
            ))
        } else if has_shape && let Ok(time) = format!("{:0>5}", text.trim_end_matches('Z')).parse()
        {
            Ok(Self::OnTheClock(time))
        } else {
            Err("expected a positive duration with a unit, such as 15m or 2d, or a UTC time, such as 03:00 or \
                 '2026-03-02 03:00'"
                .into())
        }
    }
}

impl Moment {
    pub fn time(self, now: Timestamp) -> Timestamp {
        match self {
            Self::Ago(span) => earlier(now, span),
            Self::At(time) => time.max(Timestamp::UNIX_EPOCH),
            Self::OnTheClock(time) => {
                let today = Offset::UTC.to_datetime(now).time().duration_since(time);
                now - if today.is_negative() { today + DAY } else { today }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_saying_when_gives_the_same_time() {
        let now: Timestamp = "2026-03-02T09:00:00Z".parse().unwrap();
        let hours = |text: &str| {
            text.parse::<Moment>()
                .map(|it| now.duration_since(it.time(now)).as_mins() as f64 / 60.0)
        };
        for text in [
            "6h",
            " 360M ",
            "6h ago",
            "03:00",
            "3:00",
            "03:00:00 utc",
            "2026-03-02 03:00",
            "2026-03-02t04:00+01:00",
        ] {
            assert_eq!(hours(text), Ok(6.0), "{text}");
        }
        assert_eq!(
            [hours("2d"), hours("1w"), hours("22:00"), hours("2026-03-02")],
            [48.0, 168.0, 11.0, 9.0].map(Ok)
        );
        for text in ["", "15", "0s", "25:00", "04:00+01:00", "yesterday", "1 month"] {
            assert!(hours(text).is_err(), "{text}");
        }
    }
}
