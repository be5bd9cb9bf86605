//! Calico's selectors, such as `app == 'api' && !has(legacy)`.

use serde::{Deserialize, Deserializer, Serialize};

use super::flow::{Fit, NAME_LABEL, Requirement};
use crate::model::kubernetes::Labels;

/// A selector that is nested deeper than this is not evaluated.
const MAX_DEPTH: usize = 8;

/// A selector is parsed as it is read, so that redaction can replace the labels in it.
#[derive(Serialize)]
#[serde(transparent)]
pub struct Expression(Term);

#[derive(Deserialize, Serialize)]
enum Term {
    All(Vec<Term>),
    Any(Vec<Term>),
    Not(Box<Term>),
    Own(Requirement),
    OfNamespace(Requirement),
    Unknown,
}

impl<'de> Deserialize<'de> for Expression {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Written {
            Parsed(Term),
            Text(String),
        }
        Ok(Self(match Written::deserialize(deserializer)? {
            Written::Parsed(term) => term,
            Written::Text(text) if text.trim().is_empty() => Term::All(Vec::new()),
            Written::Text(text) => {
                let mut parser = Parser(&text);
                parser.any(0).filter(|_| parser.0.trim().is_empty()).unwrap_or(Term::Unknown)
            }
        }))
    }
}

impl Expression {
    pub fn fit(&self, own: &Labels, namespace: &Labels) -> Fit {
        self.0.fit(own, namespace)
    }
}

impl Term {
    fn fit(&self, own: &Labels, namespace: &Labels) -> Fit {
        match self {
            Self::All(terms) => Fit::all(terms.iter().map(|it| it.fit(own, namespace))),
            Self::Any(terms) => Fit::any(terms.iter().map(|it| it.fit(own, namespace))),
            Self::Not(term) => term.fit(own, namespace).inverse(),
            Self::Own(requirement) => requirement.is_met_by(own).into(),
            Self::OfNamespace(requirement) => requirement.is_met_by(namespace).into(),
            Self::Unknown => Fit::Maybe,
        }
    }

    fn on_label(key: &str, operator: &str, values: Vec<String>) -> Self {
        match key.strip_prefix("projectcalico.org/") {
            Some("namespace" | "name") => {
                Self::OfNamespace(Requirement::new(NAME_LABEL, operator, values))
            }
            Some(_) => Self::Unknown,
            None => Self::Own(Requirement::new(key, operator, values)),
        }
    }
}

/// The text that is left to read.
struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    fn takes(&mut self, token: &str) -> bool {
        self.0.trim_start().strip_prefix(token).inspect(|rest| self.0 = rest).is_some()
    }

    fn label(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let end = text.find(|it: char| !it.is_alphanumeric() && !"_./-".contains(it));
        let (label, rest) = text.split_at(end.unwrap_or(text.len()));
        self.0 = rest;
        label
    }

    fn value(&mut self) -> Option<String> {
        let quote = ["'", "\""].into_iter().find(|quote| self.takes(quote))?;
        let (value, rest) = self.0.split_once(quote)?;
        self.0 = rest;
        Some(value.into())
    }

    fn list<T>(
        &mut self,
        separator: &str,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.takes(separator) {
            items.push(item(self)?);
        }
        Some(items)
    }

    fn any(&mut self, depth: usize) -> Option<Term> {
        self.list("||", |parser| parser.list("&&", |parser| parser.term(depth)).map(Term::All))
            .map(Term::Any)
    }

    fn term(&mut self, depth: usize) -> Option<Term> {
        if depth > MAX_DEPTH {
            None
        } else if self.takes("!") {
            Some(Term::Not(self.term(depth + 1)?.into()))
        } else if self.takes("(") {
            self.any(depth + 1).filter(|_| self.takes(")"))
        } else if self.takes("all()") {
            Some(Term::All(Vec::new()))
        } else if self.takes("has(") {
            let key = self.label();
            self.takes(")").then(|| Term::on_label(key, "Exists", Vec::new()))
        } else {
            let key = self.label();
            let operators = [("==", "In"), ("!=", "NotIn"), ("in", "In"), ("not in", "NotIn")];
            let (_, operator) = operators.into_iter().find(|(token, _)| self.takes(token))?;
            let values = if self.takes("{") {
                self.list(",", Self::value).filter(|_| self.takes("}"))?
            } else {
                vec![self.value()?]
            };
            Some(Term::on_label(key, operator, values))
        }
    }
}
