//! A container's image and limits. They are kept as numbers, so that redaction leaves them alone.

use serde::{Deserialize, Serialize};

/// The version of CoreDNS that an image's name and tag stand for, if they do.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(from = "Written<Option<[u16; 3]>>")]
pub struct CorednsVersion(pub Option<[u16; 3]>);

/// An amount in cores or in bytes, which is zero if it is not understood.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(from = "Written<f64>")]
pub struct Quantity(pub f64);

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Resources {
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Limits {
    pub cpu: Option<Quantity>,
    pub memory: Option<Quantity>,
}

/// A value as Kubernetes writes it, or as evidence has kept it.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Written<T> {
    Text(String),
    Kept(T),
}

impl From<Written<Option<[u16; 3]>>> for CorednsVersion {
    fn from(image: Written<Option<[u16; 3]>>) -> Self {
        let parse = |image: &str| {
            let (name, tag) = image.split('@').next()?.rsplit('/').next()?.split_once(':')?;
            let mut numbers =
                tag.trim_start_matches('v').split(['.', '-', '+']).map(|it| it.parse().ok());
            name.contains("coredns").then_some([
                numbers.next()??,
                numbers.next()??,
                numbers.next()??,
            ])
        };
        match image {
            Written::Text(image) => Self(parse(&image)),
            Written::Kept(version) => Self(version),
        }
    }
}

impl From<Written<f64>> for Quantity {
    fn from(amount: Written<f64>) -> Self {
        const UNITS: [(&str, f64); 8] = [
            ("m", 1e-3),
            ("k", 1e3),
            ("M", 1e6),
            ("G", 1e9),
            ("Ki", 1024.0),
            ("Mi", 1_048_576.0),
            ("Gi", 1_073_741_824.0),
            ("", 1.0),
        ];
        let parse = |text: &str| {
            UNITS
                .iter()
                .find_map(|(unit, size)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * size))
        };
        match amount {
            Written::Text(text) => Self(parse(&text).filter(|it| it.is_finite()).unwrap_or(0.0)),
            Written::Kept(number) => Self(number),
        }
    }
}
