use async_trait::async_trait;

use super::*;

/// Like HTTP, it learns only from a request that nothing is there.
struct Absent;

#[async_trait]
impl Transport for Absent {
    fn connection(&self) -> Option<u64> {
        Some(1)
    }

    async fn ensure_connected(&mut self) -> Result<(), String> {
        Ok(())
    }

    async fn ask(&mut self, _: &str, _: &Field) -> Result<Reply, Fault> {
        Err(Fault::Unsent("is away".into()))
    }

    async fn send(&mut self, _: &Outgoing<'_>) -> Result<Reply, Fault> {
        Err(Fault::Unsent("is away".into()))
    }

    async fn send_stop_now(&mut self, _: &[Outgoing<'_>]) {}
}

#[tokio::test]
async fn requests_that_cannot_be_sent_are_tried_less_and_less_often() {
    let (mut line, field) = (
        Line::new(Box::new(Absent), Site::default(), None),
        Field::default(),
    );
    for ceiling in [FIRST_RETRY, 2 * FIRST_RETRY] {
        tokio::time::sleep(line.pause_left()).await;
        assert!(line.read(&[(Kind::String, &field)]).await.is_err());
        let pause = line.failure.as_ref().unwrap().pause;
        assert!((ceiling / 2..=ceiling).contains(&pause), "{pause:?}");
    }
}
