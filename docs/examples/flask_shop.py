from flask import Flask, request
from flask_sqlalchemy import SQLAlchemy

from wsqueue.integrations.flask import WSQueue

db = SQLAlchemy()
queues = WSQueue()


class Order(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    item = db.Column(db.Text, nullable=False)


class Invoice(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    order_id = db.Column(db.ForeignKey(Order.id), nullable=False)


@queues.handler("orders", concurrency=2)
def invoice(message):
    db.session.add(Invoice(order_id=message.payload["id"]))  # commits with the message's removal


def create_app():
    app = Flask(__name__)
    app.config.from_prefixed_env()  # FLASK_SQLALCHEMY_DATABASE_URI=postgresql+psycopg2:///shop
    db.init_app(app)
    queues.init_app(app)
    with app.app_context():
        db.create_all()

    @app.post("/orders")
    def place_order():
        order = Order(item=request.form["item"])
        db.session.add(order)
        db.session.flush()
        queues.publish("Orders.Placed", {"id": order.id}, queue="orders")
        db.session.commit()  # the order and the message, or neither
        return {"id": order.id}

    return app
